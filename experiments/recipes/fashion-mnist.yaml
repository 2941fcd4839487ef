task: fashion-mnist
sparsity: [0.9, 0.95, 0.98]
methods: [dense, pdp, pdp@magnitude, rectified, magnitude, magnitude@score, str, optg,
  feather, feather@score, random]
method_args:
  pdp@magnitude: {score: magnitude}
  magnitude@score: {score: sensitivity}
  feather@score: {score: sensitivity}
