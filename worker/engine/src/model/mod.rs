//! A model's files, and its forward pass.

pub(crate) mod config;
pub(crate) mod files;
mod llama;
mod rope;
pub(crate) mod weights;

pub(crate) use llama::Llama;
pub use weights::weight_files;

use crate::schedule::{Batch, StepLimits};
use crate::{DeviceError, LoadError};

/// Says whether the engine runs the model that a `config.json` describes, before its weights are
/// fetched.
pub fn check_config(config_json: &[u8]) -> Result<(), LoadError> {
    config::Config::parse(config_json).map(drop)
}

/// A model loaded on a device.
pub(crate) trait Model: Send {
    fn limits(&self) -> StepLimits;
    fn kv_pages(&self) -> usize;
    fn allocated_bytes(&self) -> usize;
    /// Runs a step, and draws a token for each of its outputs.
    fn forward(&mut self, batch: &Batch) -> Result<Vec<u32>, DeviceError>;
    /// The logits behind one output of the last step.
    fn logits(&self, output: usize) -> Result<Vec<f32>, DeviceError>;
}
