"""Normalisations, softmax and the losses built on it."""

#: The ops that each module defines.
OPS = {
    "batch_norm": "BatchNormalization",
    "group_norm": "GroupNormalization InstanceNormalization",
    "losses": "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss",
    "rescaling": "LRN LpNormalization MeanVarianceNormalization",
    "row_norm": "LayerNormalization RMSNormalization",
    "softmax": "Hardmax LogSoftmax Softmax",
}
