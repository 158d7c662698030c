//! What every HTTP client needs of TLS.

use std::error::Error;
use std::{io, iter};

/// Does nothing if this process has a provider already.
pub fn install_provider() {
    #[expect(
        deprecated,
        reason = "ring is the one provider that the workspace builds"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// Whether a server's certificate was refused, or this system has no root certificates.
pub fn is_untrusted(error: &(dyn Error + 'static)) -> bool {
    // An I/O error's `source` skips the error that it wraps.
    let mut causes = iter::successors(Some(error), |&error| {
        match error.downcast_ref::<io::Error>() {
            Some(error) => (error.get_ref()).map(|inner| inner as &(dyn Error + 'static)),
            None => error.source(),
        }
    });
    causes.any(|cause| {
        matches!(
            cause.downcast_ref(),
            Some(rustls::Error::InvalidCertificate(_) | rustls::Error::General(_))
        )
    })
}
