"""The ResUNet and the GAN."""
