task: shakespeare
sparsity: [0.75, 0.9]
methods: [dense, pdp, pdp@magnitude, rectified, magnitude, magnitude@score, str, optg,
  feather, feather@score, random]
method_args:
  pdp@magnitude: {score: magnitude}
  magnitude@score: {score: sensitivity}
  feather@score: {score: sensitivity}
