//! A model hub for tests: local models, a caching relay and injected faults.
