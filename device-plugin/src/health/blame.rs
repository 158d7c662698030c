//! What the end of a task says of its device.

use warmset_core::limits::MAX_COUNT;
use warmset_core::{Reason, Report, Stage, Step, Work};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finding {
    /// The device ran the model.
    Success,
    /// The device is to blame.
    Failure(Reason),
    OutOfMemory {
        footprint_bytes: u64,
        /// Whether the need was computed. One that the job gave may be the job's mistake.
        is_devices_fault: bool,
    },
    /// The task did not test the device, or failed for a cause outside it.
    Nothing,
}

impl Finding {
    /// `stage` is how far the task had come before its last report.
    pub fn of(work: &Work, stage: Stage, last: &Report) -> Self {
        let generates = match &work.batch {
            Some(batch) => matches!(batch.step, Step::Run { .. }),
            None => !work.is_load(),
        };
        match last.failure.as_ref().map(|failure| &failure.reason) {
            None if generates && last.requests.completed > 0 => Self::Success,
            Some(reason @ (Reason::DeviceError | Reason::CudaContextLost)) => {
                Self::Failure(reason.clone())
            }
            // Until the model is loaded, it is more likely storage that hangs.
            Some(Reason::WorkerHung) if generates && stage == Stage::Generating => {
                Self::Failure(Reason::WorkerHung)
            }
            Some(Reason::CudaOutOfMemory) => {
                let footprint = last.footprint.unwrap_or_default().sized(work.sizing);
                Self::OutOfMemory {
                    footprint_bytes: footprint.portable_bytes().min(MAX_COUNT),
                    is_devices_fault: last.footprint.is_some()
                        && work.sizing.gpu_memory_bytes.is_none(),
                }
            }
            _ => Self::Nothing,
        }
    }
}
