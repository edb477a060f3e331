"""The kernels of recurrent layers: the gated delta rule, and the short causal convolution."""
