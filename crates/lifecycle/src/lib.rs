//! Every transition of pods, gangs, Jobs, leases and resizes.
