//! Errors as the reasons that a job's status shows.

use warmset_batch::BatchError;
use warmset_core::{Failure, ModelUri, Reason};
use warmset_engine::{DeviceError, LoadError, RequestError};
use warmset_hub::ModelError;
use warmset_storage::{Cancelled, Fault};

/// Why a task stopped short.
pub enum Interruption {
    Cancelled,
    /// The worker can take the next task.
    Failed(Failure),
    /// Likewise. Its reason depends on whose memory the device has.
    OutOfMemory(String),
    /// The CUDA context is beyond use, and only a new process gets a new one.
    Poisoned(Failure),
}

impl Interruption {
    pub fn from_model(uri: &ModelUri, error: ModelError) -> Self {
        let message = format!("cannot load {uri}: {}", in_a_cluster(&error));
        match (reason_for(&error), error) {
            (_, ModelError::Load(LoadError::Device(error))) => Self::from_device(&error, &message),
            (Some(reason), _) => Self::Failed(Failure::new(reason, message)),
            (None, _) => Self::Cancelled,
        }
    }

    pub fn is_of_device(&self) -> bool {
        match self {
            Self::Cancelled => false,
            Self::Failed(failure) => failure.reason == Reason::DeviceError,
            Self::OutOfMemory(_) | Self::Poisoned(_) => true,
        }
    }

    fn from_device(error: &DeviceError, message: &str) -> Self {
        match error {
            DeviceError::OutOfMemory { device, detail } => {
                Self::OutOfMemory(format!("out of memory on {device}: {detail}"))
            }
            DeviceError::Poisoned(_) => {
                Self::Poisoned(Failure::new(Reason::CudaContextLost, message))
            }
            DeviceError::NotANumber => Self::Failed(Failure::new(Reason::CorruptModel, message)),
            DeviceError::ActivationOverflow | DeviceError::CacheOverflow => {
                Self::Failed(Failure::new(Reason::UnsupportedModel, message))
            }
            DeviceError::NoDriver(_) | DeviceError::Failed(_) => {
                Self::Failed(Failure::new(Reason::DeviceError, message))
            }
        }
    }
}

/// `None` if the work was cancelled.
fn reason_for(error: &ModelError) -> Option<Reason> {
    // Outages and refusals are the same whichever files they hit.
    let of_part = |cause, own: Reason| match reason_for(cause)? {
        Reason::ModelNotFound | Reason::UnsupportedModel | Reason::CorruptModel => Some(own),
        other => Some(other),
    };
    Some(match error {
        ModelError::Cancelled(_) => return None,
        ModelError::OfAdapter(_, cause) => of_part(cause, Reason::InvalidAdapter)?,
        ModelError::OfBlend(_, cause) => of_part(cause, Reason::InvalidBlend)?,
        ModelError::NoAdapterFile(_) => Reason::InvalidAdapter,
        ModelError::Load(LoadError::Device(_)) => Reason::DeviceError,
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
        | ModelError::Oversized { .. }
        | ModelError::Load(LoadError::Corrupt { .. }) => Reason::CorruptModel,
        ModelError::DiskFull { .. }
        | ModelError::Cache { .. }
        | ModelError::Load(LoadError::Io { .. }) => Reason::CacheUnavailable,
    })
}

/// An error's own advice is for someone at a shell, who can set the worker's variables.
fn in_a_cluster(error: &ModelError) -> String {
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
            format!("its adapter {name}: {}", in_a_cluster(cause))
        }
        ModelError::OfBlend(name, cause) => {
            format!("the model to blend in, {name}: {}", in_a_cluster(cause))
        }
        other => other.to_string(),
    }
}

impl From<Cancelled> for Interruption {
    fn from(_: Cancelled) -> Self {
        Self::Cancelled
    }
}

impl From<BatchError> for Interruption {
    fn from(error: BatchError) -> Self {
        let failed = |reason| Self::Failed(Failure::new(reason, error.to_string()));
        error.reason().map_or(Self::Cancelled, failed)
    }
}

impl From<DeviceError> for Interruption {
    fn from(error: DeviceError) -> Self {
        Self::from_device(&error, &error.to_string())
    }
}

/// The failure of one prompt.
pub fn of_request(error: &RequestError) -> Failure {
    match error {
        RequestError::PromptTooLong { .. } | RequestError::PromptTooLarge { .. } => {
            Failure::new(Reason::PromptTooLong, error.to_string())
        }
        RequestError::InputTooLong { max_tokens, .. } => Failure::new(
            Reason::PromptTooLong,
            format!(
                "the prompt is longer than the model's {max_tokens} tokens; shorten or split it, or \
                 put it in a file, where a request can ask for truncation"
            ),
        ),
        RequestError::Invalid { .. }
        | RequestError::NoTemplate(_)
        | RequestError::DoesNotGenerate
        | RequestError::DoesNotEmbed
        | RequestError::Unenforceable(_) => Failure::new(Reason::InvalidRequest, error.to_string()),
        // A template's own words may quote the prompt, and this message reaches Events.
        RequestError::Template(_) => Failure::new(
            Reason::InvalidRequest,
            "the model's chat template refuses these messages; some templates allow no \
             parameters.system, so try without it",
        ),
    }
}
