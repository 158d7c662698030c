//! kubelet's device plugin protocol, and the resources that Warmset offers through it.

mod endpoint;
pub mod gpu;
pub mod resident_model;

pub use endpoint::{Devices, Endpoint};

#[expect(clippy::pedantic, reason = "generated code")]
mod proto {
    tonic::include_proto!("v1beta1");
}

#[cfg(test)]
mod tests;
