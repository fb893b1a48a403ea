"""Resampling, cropping and rearranging images."""

#: The ops that each module defines.
OPS = {
    "patches": "CenterCropPad Col2Im",
    "pixel_blocks": "DepthToSpace SpaceToDepth",
    "regions": "MaxRoiPool RoiAlign",
    "resize": "Resize Upsample",
    "sampling": "AffineGrid GridSample",
}
