//! The requests with which the worker itself controls a server. No user's request can reach them.

use super::Client;
use super::response::{SendError, send};

impl Client {
    /// Posts to `path`, and waits until the server has done what it asks. The error continues a
    /// sentence that starts with "the server".
    pub async fn control(&self, path: &str) -> Result<(), String> {
        let request = self.http.post(format!("{}{path}", self.origin));
        let sent = tokio::time::timeout(self.hang_timeout, send(request)).await;
        match sent {
            Ok(Ok(_)) => Ok(()),
            Ok(Err(SendError::Failed { what, .. })) => Err(what),
            Ok(Err(SendError::Rejected(_) | SendError::Busy(_))) => Err(format!("refused {path}")),
            Err(_) => Err(format!(
                "did not answer within {} s",
                self.hang_timeout.as_secs()
            )),
        }
    }
}
