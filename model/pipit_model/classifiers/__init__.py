"""MLPs, CNNs and ResNets. Opening a folder and preparing inputs need no torch; running does."""
