# Each row makes one colour from the look's own red, green and blue, from 0 to 1, and adds its last number.
phys_mamba_calibration: 1
weights: sha256-f3eab10d68fe
looks:
  clear:
    red: [1.2000, -0.1500, 0.0000, 0.0200]
    green: [0.0500, 0.9000, 0.0500, 0.0200]
    blue: [0.0000, -0.2000, 1.1000, 0.0200]
