//! Tests of the `warmset-worker` binary, run as its users run it.

mod batch;
mod cache;
mod files;
mod gpu;
mod hub;
mod openai;
mod plugin;
mod reference;
mod residency;
mod scene;
mod serve;
