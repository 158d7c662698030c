//! Small seeded models for tests.
