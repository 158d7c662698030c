//! Resolves a task's model URIs to the revisions that it runs.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use warmset_core::{Alpha, ModelKey, ModelUri, ResidentModel, Revisions, Tier, Variant};
use warmset_hub::{Commit, ModelError, ModelStore, Part, Version};

use crate::task::{ModelSpec, Task};

/// How long a branch or tag is assumed to point where it last did. Jobs in quick succession skip the
/// round trip to the hub and spare its rate limit. A job that starts this long after a push sees it.
const REVISION_LIFETIME: Duration = Duration::from_secs(10);

pub struct Resolver {
    store: ModelStore,
    recent: HashMap<ModelKey, (Commits, Instant)>,
}

/// The files of a model, and of any model that is blended in.
pub struct Versions {
    pub model: Version,
    pub blend: Option<(Version, Alpha)>,
}

/// What tells [`Versions`] apart from others with the same URIs.
#[derive(Clone, PartialEq, Eq)]
pub struct Commits {
    pub model: Commit,
    pub blend: Option<Commit>,
}

impl Resolver {
    pub fn new(store: ModelStore) -> Self {
        let recent = HashMap::new();
        Self { store, recent }
    }

    /// The commits that the task must run, if they are known without any I/O.
    pub fn known(&self, spec: &ModelSpec) -> Result<Option<Commits>, ModelError> {
        if let Some(model) = pinned_commit(spec, Part::Model)? {
            let blend = pinned_commit(spec, Part::Blend)?;
            return Ok(Some(Commits { model, blend }));
        }
        let recent = self.recent.get(&spec.variant.key());
        let recent = recent.filter(|(_, at)| at.elapsed() < REVISION_LIFETIME);
        Ok(recent.map(|(commits, _)| commits.clone()))
    }

    /// Asks the hub or the storage. `part` says which of the model's files are wanted.
    pub fn resolve(&mut self, task: &Task, part: Part) -> Result<Versions, ModelError> {
        let (spec, variant) = (&task.model, &task.model.variant);
        let model = self.pin(task, part, &variant.uri)?;
        let pin_blend = |uri, alpha| self.pin(task, Part::Blend, uri).map(|it| (it, alpha));
        let blend = variant
            .blend
            .as_ref()
            .map(|it| pin_blend(&it.uri, it.alpha));
        let blend = blend.transpose()?;
        let versions = Versions { model, blend };

        let key = variant.key();
        (self.recent).retain(|other, (_, at)| *other != key && at.elapsed() < REVISION_LIFETIME);
        // A folder is checked for every job, so that one that was overwritten is never served stale.
        let is_stored = |part| matches!(spec.uri(part), Some(ModelUri::Stored(_)));
        if spec.revisions.is_none() && !is_stored(Part::Model) && !is_stored(Part::Blend) {
            (self.recent).insert(key, (versions.commits(), Instant::now()));
        }
        Ok(versions)
    }

    pub fn resolve_adapter(&self, task: &Task) -> Result<Option<Version>, ModelError> {
        let pin = |uri| self.pin(task, Part::Adapter, uri);
        task.model.adapter.as_ref().map(pin).transpose()
    }

    fn pin(&self, task: &Task, part: Part, uri: &ModelUri) -> Result<Version, ModelError> {
        let wanted = pinned_commit(&task.model, part)?;
        self.store.pin(part, uri, wanted.as_ref(), &task.cancel)
    }
}

/// The commit of `part` that the task's job began with.
pub fn pinned_commit(spec: &ModelSpec, part: Part) -> Result<Option<Commit>, ModelError> {
    let (Some(revisions), Some(_)) = (&spec.revisions, spec.uri(part)) else {
        return Ok(None);
    };
    let revision = match part {
        Part::Model | Part::Whole => Some(revisions.model.as_str()),
        Part::Blend => revisions.blend.as_deref(),
        Part::Adapter => revisions.adapter.as_deref(),
    };
    (revision.and_then(Commit::parse).map(Some)).ok_or(ModelError::Changed)
}

impl Versions {
    pub fn commits(&self) -> Commits {
        Commits {
            model: self.model.commit.clone(),
            blend: self.blend.as_ref().map(|(other, _)| other.commit.clone()),
        }
    }
}

impl Commits {
    /// How the device plugin is told that these weights are in memory.
    pub fn describe(&self, variant: &Variant, tier: Tier, bytes: u64) -> ResidentModel {
        ResidentModel {
            uri: variant.uri.clone(),
            quantization: variant.quantization.clone(),
            blend: variant.blend.clone(),
            runtime: variant.runtime.clone(),
            needs_runtime: false,
            revision: self.model.to_string(),
            tier,
            bytes,
            namespace: None,
        }
    }

    pub fn revisions(&self, adapter: Option<&Commit>) -> Revisions {
        Revisions {
            model: self.model.to_string(),
            blend: self.blend.as_ref().map(Commit::to_string),
            adapter: adapter.map(Commit::to_string),
        }
    }
}

/// An answer's `system_fingerprint`: `REVISION[+blend:ALPHA:REVISION][+adapter:REVISION]`.
pub fn fingerprint(revisions: &Revisions, alpha: Option<Alpha>) -> String {
    let mut text = revisions.model.clone();
    let blend = revisions.blend.as_ref().zip(alpha);
    text.extend(blend.map(|(revision, alpha)| format!("+blend:{alpha}:{revision}")));
    text.extend((revisions.adapter.iter()).map(|revision| format!("+adapter:{revision}")));
    text
}
