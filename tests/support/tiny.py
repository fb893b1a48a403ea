"""What Arm's and Google's runtimes take for MLPerf Tiny's int8 models."""

#: CMSIS-NN's instructions for one run, with the same compiler, flags and emulator as ours.
CMSIS_NN = {
    "m4": {"kws_int8": 7.70e6, "vww_int8": 24.09e6, "resnet8_int8": 29.86e6, "ad_int8": 0.580e6},
    "m55": {"kws_int8": 1.814e6, "vww_int8": 6.549e6, "resnet8_int8": 4.909e6, "ad_int8": 0.1471e6},
}
#: The bytes of TensorFlow Lite Micro's arena.
TFLITE_MICRO = {"kws_int8": 24_272, "vww_int8": 103_680, "resnet8_int8": 55_984, "ad_int8": 3_984}
