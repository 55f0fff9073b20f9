//! Runs IMB and the rsrdma benchmark on several MPIs, side by side.
