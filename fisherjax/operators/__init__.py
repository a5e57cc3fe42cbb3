"""Information that is too large to write down, as a linear map."""
