//! Runs inference tasks and batch files.
