//! Why storage could not be used. Each message names the cause and the fix, and holds no secret.

use std::io::{self, ErrorKind};

use crate::cancel::Cancelled;

pub type Result<T, E = Fault> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot {} {place}: {fault}", format!("{access:?}").to_lowercase())]
pub struct StorageError {
    pub access: Access,
    pub place: String,
    pub fault: Fault,
}

/// Its names are the verbs of error messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Use,
    Read,
    List,
    Write,
    Remove,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("there is no such file; check the spelling of its path")]
    NotFound,
    #[error("it exists already")]
    Exists,
    #[error("it was changed or removed while in use")]
    Changed,
    /// A path or a setting that cannot work.
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Denied(String),
    #[error("there is no room ({0}); free some space, or enlarge the volume or the quota")]
    Full(String),
    /// Another try may work.
    #[error("{0}")]
    Unavailable(String),
    #[error("the work was cancelled")]
    Cancelled,
}

impl Fault {
    pub(crate) fn at(self, access: Access, place: &impl ToString) -> StorageError {
        StorageError {
            access,
            place: place.to_string(),
            fault: self,
        }
    }
}

impl From<Cancelled> for Fault {
    fn from(_: Cancelled) -> Self {
        Self::Cancelled
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::NotFound => Self::NotFound,
            ErrorKind::AlreadyExists => Self::Exists,
            ErrorKind::PermissionDenied => Self::Denied(format!(
                "{error}; give user {} access to it and to its folder",
                rustix::process::geteuid().as_raw()
            )),
            ErrorKind::ReadOnlyFilesystem => {
                Self::Denied(format!("{error}; choose a volume that can be written"))
            }
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
                Self::Full(error.to_string())
            }
            ErrorKind::NotADirectory | ErrorKind::IsADirectory | ErrorKind::InvalidFilename => {
                Self::Invalid(format!("{error}; check its path"))
            }
            _ => Self::Unavailable(format!("{error}; check the volume")),
        }
    }
}
