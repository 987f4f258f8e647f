"""Works out the launches and allocations that a call needs, once for all the calls that look alike."""
