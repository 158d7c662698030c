//! Moves a slot's socket from one lease to the next.

use tokio::sync::mpsc;
use tracing::{info, warn};
use warmset_crds::Holder;
use warmset_wire::ToWorker;

use super::link::{Event, Link};
use crate::state_dir::StateDir;

/// The way to the worker that has the lease.
#[derive(Default)]
pub struct Worker {
    holder: Option<Holder>,
    link: Option<Link>,
    outbox: Option<mpsc::UnboundedSender<ToWorker>>,
    has_warned: bool,
}

impl Worker {
    /// Listens for `holder`, and for nobody else.
    pub fn follow(&mut self, holder: Option<&Holder>, state_dir: &StateDir, slot: u32) {
        if self.holder.as_ref() != holder {
            if let Some(former) = std::mem::take(self).holder {
                info!("the lease of {}/{} ended", former.namespace, former.pod);
                if let Err(error) = state_dir.remove_socket_folder(slot, &former) {
                    warn!("cannot remove the former worker's socket: {error}");
                }
            }
            self.holder = holder.cloned();
        }

        let Some(holder) = holder.filter(|_| self.link.is_none()) else {
            return;
        };
        let folder = state_dir.prepare_socket_folder(slot, holder);
        let opened =
            (folder.map_err(Into::into)).and_then(|_| Link::open(&state_dir.socket(slot, holder)));
        match opened {
            Ok(link) => {
                info!("listening for {}/{}", holder.namespace, holder.pod);
                self.link = Some(link);
            }
            Err(error) if !self.has_warned => {
                warn!("cannot open the worker's socket: {error:#}; retrying");
                self.has_warned = true;
            }
            Err(_) => {}
        }
    }

    /// What happens next on the socket. It waits for ever while there is none.
    pub async fn next_event(&mut self) -> Event {
        let Some(link) = &mut self.link else {
            return std::future::pending().await;
        };
        link.next().await
    }

    pub fn connected(&mut self, outbox: mpsc::UnboundedSender<ToWorker>) {
        self.outbox = Some(outbox);
    }

    pub fn tell(&self, messages: Vec<ToWorker>) {
        let Some(outbox) = &self.outbox else { return };
        for message in messages {
            // If the worker has just gone, its next `Hello` shows what it missed.
            let _ = outbox.send(message);
        }
    }
}
