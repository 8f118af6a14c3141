format: h5store-split
version: 1
size: 12
fingerprint: 8e49149f29d22c17
seed: 0
ratios: {train: 0.5, val: 0.25, test: 0.25}
