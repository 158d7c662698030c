//! The task for each of the planner's decisions. Its name makes a repeat harmless.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use warmset_core::limits::MAX_WORK_BYTES;
use warmset_core::{ModelUri, Sizing, Work};
use warmset_crds::{Gpu, InferenceJob, InferenceTask, InferenceTaskSpec};
use warmset_placement::{Assignment, LoadAhead};

use super::retry;
use crate::meta::{controlled_by, digest, uid};
use crate::table::id;

/// Leaves room for a digest and a number within a name's 253 characters.
const MAX_PREFIX_CHARS: usize = 200;

/// With no `worker`, the task names a new one. The error says why the job cannot be stored in one.
pub fn for_job(
    job: &InferenceJob,
    model: &ModelUri,
    sizing: Sizing,
    assignment: &Assignment,
    gpu: &Gpu,
    worker: Option<&str>,
) -> Result<InferenceTask, String> {
    let work = Work {
        model: model.clone(),
        sizing,
        prompts: job.spec.input.prompts.clone(),
        batch: None,
        parameters: job.spec.parameters.clone().unwrap_or_default(),
        evict: assignment.evict.clone(),
    };
    // The schema counts characters, and a character may take six bytes.
    let bytes = work.stored_bytes();
    if bytes > MAX_WORK_BYTES {
        return Err(format!(
            "the prompts take {bytes} bytes as JSON, and the limit is {MAX_WORK_BYTES}: \
             split them over several jobs"
        ));
    }
    if work.prompts.is_empty() {
        return Err("list at least one prompt in input.prompts".to_owned());
    }

    let attempt = retry::current_attempt(job);
    let (namespace, job_name) = id(job);
    let prefix = &job_name[..job_name.floor_char_boundary(MAX_PREFIX_CHARS)];
    let prefix = prefix.trim_end_matches('.');
    let name = format!("{prefix}-{}-{attempt}", digest(uid(job)));
    let gpu_name = id(gpu).1;
    let new_worker = || format!("warmset-worker-{}", digest(&format!("{name}/{gpu_name}")));
    let placement = job.spec.placement.iter();
    Ok(InferenceTask {
        spec: InferenceTaskSpec {
            attempt,
            node: gpu.spec.node.clone(),
            gpus: vec![gpu_name.to_owned()],
            worker: worker.map_or_else(new_worker, str::to_owned),
            why: assignment.to_string(),
            tolerations: placement.flat_map(|p| p.tolerations.clone()).collect(),
            work,
        },
        metadata: ObjectMeta {
            namespace: Some(namespace.to_owned()),
            name: Some(name),
            owner_references: Some(controlled_by(job)),
            ..ObjectMeta::default()
        },
        status: None,
    })
}

/// `None` unless the GPU's worker is of the namespace that wants the model.
pub fn for_load(load: &LoadAhead, gpu: &Gpu) -> Option<InferenceTask> {
    let holder = (gpu.spec.holder.as_ref()).filter(|holder| holder.namespace == load.namespace)?;
    let version = gpu.metadata.resource_version.as_deref().unwrap_or_default();
    let occasion = format!("{}/{version}/{}", holder.pod, load.model);
    Some(InferenceTask {
        metadata: ObjectMeta {
            namespace: Some(holder.namespace.clone()),
            name: Some(format!("warmset-load-{}", digest(&occasion))),
            owner_references: Some(controlled_by(gpu)),
            ..ObjectMeta::default()
        },
        spec: InferenceTaskSpec {
            attempt: 0,
            node: gpu.spec.node.clone(),
            gpus: vec![id(gpu).1.to_owned()],
            worker: holder.pod.clone(),
            why: load.to_string(),
            tolerations: Vec::new(),
            work: Work {
                evict: load.evict.clone(),
                ..Work::load(load.model.clone())
            },
        },
        status: None,
    })
}
