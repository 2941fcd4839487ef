task: fashion-mnist
sparsity: [0.9, 0.95, 0.98]
methods: [dense, pdp, pdp@published, pdp@magnitude, rectified, magnitude, magnitude@score, str,
  optg, feather, feather@score, random]
method_args:
  pdp@published: {tau: 3.0e-3, schedule: linear, allocation: global_once, warmup: 0.1, ramp: 0.3}
  pdp@magnitude: {score: magnitude}
  magnitude@score: {score: sensitivity}
  feather@score: {score: sensitivity}
