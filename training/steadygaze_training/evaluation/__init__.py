"""`steadygaze evaluate`: attack a bundle, judge each result as a request would be, and report."""
