"""From IR to the text of C or CUDA C. A renderer prints, and decides nothing."""
