"""Local smoothers: `Loess` and `Kernel`."""
