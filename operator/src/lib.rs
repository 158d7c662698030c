//! Turns inference jobs into leases, worker pods and tasks.
