//! Why a task ends early, and the reason that its job's status then shows.

use warmset_batch::BatchError;
use warmset_core::{Failure, ModelUri, Reason};
use warmset_engine::{DeviceError, LoadError};
use warmset_hub::ModelError;
use warmset_storage::{Cancelled, Fault};
use warmset_wire::Device;

#[derive(Debug, thiserror::Error)]
pub enum TaskError {
    #[error(transparent)]
    Cancelled(#[from] Cancelled),
    /// The task is not at fault, and goes back in the queue.
    #[error("the back end dropped the requests when another task failed")]
    Dropped,
    #[error(transparent)]
    Failed(#[from] Failure),
    #[error(transparent)]
    Model(#[from] ModelError),
    #[error(transparent)]
    Batch(#[from] BatchError),
    #[error(transparent)]
    Device(#[from] DeviceError),
}

impl TaskError {
    pub fn new(reason: Reason, message: impl AsRef<str>) -> Self {
        Failure::new(reason, message).into()
    }

    pub fn device_error(&self) -> Option<&DeviceError> {
        match self {
            Self::Device(error) | Self::Model(ModelError::Load(LoadError::Device(error))) => {
                Some(error)
            }
            _ => None,
        }
    }

    /// `None` if the task was cancelled or dropped, which is not a failure.
    pub fn failure(&self, model: &ModelUri, device: &Device) -> Option<Failure> {
        if let Some(DeviceError::OutOfMemory { device: on, detail }) = self.device_error() {
            let (reason, fix) = match device {
                Device::Cpu => (Reason::HostOutOfMemory, "a higher spec.resources.memory"),
                Device::Gpu { .. } => (Reason::CudaOutOfMemory, "a larger GPU"),
            };
            let message = format!(
                "out of memory on {on}: {detail}, even with no other model and the smallest batch; \
                 it takes a smaller model or context length, or {fix}"
            );
            return Some(Failure::new(reason, message));
        }
        Some(match self {
            Self::Cancelled(_) | Self::Dropped => return None,
            Self::Failed(failure) => failure.clone(),
            Self::Batch(error) => Failure::new(error.reason()?, error.to_string()),
            Self::Device(error) => Failure::new(device_reason(error), error.to_string()),
            Self::Model(error) => {
                let message = format!("cannot load {model}: {}", cluster_message(error));
                Failure::new(model_reason(error)?, message)
            }
        })
    }
}

fn device_reason(error: &DeviceError) -> Reason {
    match error {
        DeviceError::OutOfMemory { .. } => Reason::CudaOutOfMemory,
        DeviceError::Poisoned(_) => Reason::CudaContextLost,
        DeviceError::NotANumber => Reason::CorruptModel,
        DeviceError::ActivationOverflow | DeviceError::CacheOverflow => Reason::UnsupportedModel,
        DeviceError::NoDriver(_) | DeviceError::Failed(_) => Reason::DeviceError,
    }
}

/// `None` if loading was cancelled.
fn model_reason(error: &ModelError) -> Option<Reason> {
    // An outage or a denial has the same reason whichever files it hits.
    let of_part = |cause, own: Reason| match model_reason(cause)? {
        Reason::ModelNotFound | Reason::UnsupportedModel | Reason::CorruptModel => Some(own),
        other => Some(other),
    };
    Some(match error {
        ModelError::Cancelled(_) => return None,
        ModelError::OfAdapter(_, cause) => of_part(cause, Reason::InvalidAdapter)?,
        ModelError::OfBlend(_, cause) => of_part(cause, Reason::InvalidBlend)?,
        ModelError::NoAdapterFile(_) => Reason::InvalidAdapter,
        ModelError::Load(LoadError::Device(error)) => device_reason(error),
        ModelError::Storage(error) => match error.fault {
            Fault::Cancelled => return None,
            Fault::NotFound => Reason::ModelNotFound,
            Fault::Changed => Reason::ModelChanged,
            Fault::Denied(_) => Reason::StorageAccessDenied,
            Fault::Invalid(_) => Reason::InvalidStorage,
            Fault::Exists | Fault::Full(_) | Fault::Unavailable(_) => Reason::StorageUnavailable,
        },
        ModelError::Changed => Reason::ModelChanged,
        ModelError::NotFound
        | ModelError::RevisionNotFound(_)
        | ModelError::NoFiles
        | ModelError::NoWeights
        | ModelError::NotFirstPart(_)
        | ModelError::NoSuchGguf(_) => Reason::ModelNotFound,
        ModelError::Gated
        | ModelError::BadToken
        | ModelError::MalformedToken
        | ModelError::Forbidden
        | ModelError::NoChecksum(_) => Reason::ModelAccessDenied,
        ModelError::HubUnavailable { .. } => Reason::HubUnavailable,
        ModelError::UnsupportedFormat(_)
        | ModelError::OnlyGguf(_)
        | ModelError::OnlyAdapter
        | ModelError::Load(LoadError::Unsupported(_) | LoadError::Missing { .. }) => {
            Reason::UnsupportedModel
        }
        ModelError::MissingShard(_)
        | ModelError::MissingPart(_)
        | ModelError::Oversized { .. }
        | ModelError::Load(LoadError::Corrupt { .. }) => Reason::CorruptModel,
        ModelError::DiskFull { .. }
        | ModelError::Cache { .. }
        | ModelError::Load(LoadError::Io { .. }) => Reason::CacheUnavailable,
    })
}

/// An error's own advice names environment variables. In a cluster, the job and the chart set those.
fn cluster_message(error: &ModelError) -> String {
    match error {
        ModelError::NotFound
        | ModelError::Gated
        | ModelError::BadToken
        | ModelError::MalformedToken
        | ModelError::NoChecksum(_)
        | ModelError::Forbidden => {
            format!("{error}; a job's HF_TOKEN is that key of the Secret in its secretName")
        }
        ModelError::HubUnavailable { cause, .. } => {
            format!("{cause}; check the network and the chart's hub.endpoint")
        }
        ModelError::OfAdapter(name, cause) => {
            format!("its adapter {name}: {}", cluster_message(cause))
        }
        ModelError::OfBlend(name, cause) => {
            format!("the model to blend in, {name}: {}", cluster_message(cause))
        }
        other => other.to_string(),
    }
}
