"""How a built-in op is defined: `@operator`, `@pointwise`, and the helpers of shape rules."""
