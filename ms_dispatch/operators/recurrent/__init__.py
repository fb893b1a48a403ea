"""Recurrent layers."""

#: The ops that each module defines.
OPS = {
    "recurrent": "GRU LSTM RNN",
}
