"""The functions of `cinn.scipy`."""
