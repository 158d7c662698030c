//! The real decision logic against a model of the cluster, with no I/O and a clock of our own.

mod chaos;
mod cluster;
mod failures;
mod health;
mod jobs;
mod lifetimes;
mod manual;
mod memory;
mod node;
mod objects;
mod placement;
mod store;
mod workers;
