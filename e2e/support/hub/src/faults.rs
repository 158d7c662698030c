//! Ways in which a hub, or the network before it, lets a client down.

use std::io::{self, Read};
use std::net::TcpStream;

use crate::http::{Request, Response};

/// What goes wrong with a reply.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// 429, with the wait in a `RateLimit` header, as the real hub sends it.
    RateLimit { seconds: u64 },
    /// 429, with the wait in a `Retry-After` header.
    RetryAfter { seconds: u64 },
    /// This status and no body.
    Status(u16),
    /// The repository's terms have not been accepted.
    Gated,
    /// A redirect to the same path on the same host.
    Redirect,
    /// The connection closes after part of the body.
    Cut { after_bytes: u64 },
    /// The connection stays open and silent after part of the body, until the client gives up.
    Stall { after_bytes: u64 },
    /// The body has the right length and other contents.
    WrongBytes,
    /// The whole file is sent although a range was asked for.
    IgnoreRange,
}

impl Fault {
    /// Answers `request` with `answer`, as this fault changes it.
    pub(crate) fn apply(
        self,
        request: &Request,
        client: TcpStream,
        answer: impl Fn(&Request) -> Response,
    ) -> Response {
        match self {
            Self::RateLimit { seconds } => {
                Response::empty(429).header("RateLimit", format!("\"api\";r=0;t={seconds}"))
            }
            Self::RetryAfter { seconds } => {
                Response::empty(429).header("Retry-After", seconds.to_string())
            }
            Self::Status(status) => Response::empty(status),
            Self::Gated => Response::empty(401).header("X-Error-Code", "GatedRepo"),
            Self::Redirect => Response::empty(307).header("Location", &request.path),
            Self::Cut { after_bytes } => answer(request).map_body(|body| body.take(after_bytes)),
            // The client sends nothing more, so reading from it blocks until it hangs up.
            Self::Stall { after_bytes } => {
                answer(request).map_body(|body| body.take(after_bytes).chain(client))
            }
            Self::WrongBytes => answer(request).map_body(Inverted),
            Self::IgnoreRange => answer(&Request {
                first_byte: None,
                ..request.clone()
            }),
        }
    }
}

struct Inverted<R>(R);

impl<R: Read> Read for Inverted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        for byte in &mut buffer[..count] {
            *byte = !*byte;
        }
        Ok(count)
    }
}
