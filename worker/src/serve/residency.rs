//! The model that stays in the device's memory between tasks.

use std::time::{Duration, Instant};

use warmset_core::{LoadedModel, ModelUri, ResidentModel, Start};
use warmset_engine::{Device, Engine};

use super::ledger::Ledger;
use crate::cancel::CancelToken;
use crate::models::{Commit, ModelError, ModelStore};

/// How long a branch or tag is taken to point where it last did. Jobs in quick succession skip the
/// hub's round trip and spare its rate limit, and a job that starts this long after a push sees it.
const REVISION_LIFETIME: Duration = Duration::from_secs(10);

pub struct Residency<'a> {
    device: Device,
    store: ModelStore,
    ledger: &'a Ledger,
    resident: Option<Resident>,
}

pub struct Resident {
    pub engine: Engine,
    uri: ModelUri,
    commit: Commit,
    resolved_at: Instant,
}

impl Resident {
    pub fn describe(&self) -> LoadedModel {
        let context_length = self.engine.context_length() as u64;
        LoadedModel {
            revision: self.commit.to_string(),
            context_length,
        }
    }
}

impl<'a> Residency<'a> {
    pub fn new(device: Device, store: ModelStore, ledger: &'a Ledger) -> Self {
        Self {
            device,
            store,
            ledger,
            resident: None,
        }
    }

    /// Makes `uri` the resident model. If that takes a load, `on_cold` is called first.
    pub fn acquire(
        &mut self,
        uri: &ModelUri,
        cancel: &CancelToken,
        on_cold: impl FnOnce(),
    ) -> Result<(&mut Resident, Start), ModelError> {
        let (commit, resolved_at) = self.resolve(uri, cancel)?;
        let is_wanted = |held: &mut Resident| {
            held.commit == commit && held.uri.repository() == uri.repository()
        };
        let (engine, start) = if let Some(resident) = self.resident.take_if(is_wanted) {
            (resident.engine, Start::Warm)
        } else {
            on_cold();
            // The old model goes only now, so that a misspelt or unsupported one costs it nothing.
            let fetched = self.store.fetch(uri, &commit, cancel, &|_, _, _| ())?;
            cancel.check()?;
            self.resident = None;
            self.ledger.set_residency(Vec::new());
            (fetched.load(&self.device)?, Start::Cold)
        };
        self.ledger.set_residency(vec![ResidentModel {
            uri: uri.clone(),
            revision: commit.to_string(),
            tier: warmset_core::Tier::Gpu,
            bytes: engine.resident_bytes(),
            namespace: None,
        }]);
        Ok((
            self.resident.insert(Resident {
                engine,
                uri: uri.clone(),
                commit,
                resolved_at,
            }),
            start,
        ))
    }

    fn resolve(
        &self,
        uri: &ModelUri,
        cancel: &CancelToken,
    ) -> Result<(Commit, Instant), ModelError> {
        match &self.resident {
            Some(held) if held.uri == *uri && held.resolved_at.elapsed() < REVISION_LIFETIME => {
                Ok((held.commit.clone(), held.resolved_at))
            }
            _ => Ok((self.store.resolve(uri, cancel)?, Instant::now())),
        }
    }
}
