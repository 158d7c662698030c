//! Asks the planner about the jobs that have no task, and turns its decisions into writes.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use warmset_core::limits::MAX_WORK_BYTES;
use warmset_core::{Failure, ModelUri, Reason, Work};
use warmset_crds::{Gpu, InferenceJob, InferenceTask, InferenceTaskSpec};
use warmset_placement::{self as planner, Decision, Outcome, Snapshot, Warmth};

use super::{Claims, View, Writes, fleet, retry, status};
use crate::meta::{controlled_by, created, digest, uid};
use crate::table::id;
use crate::world::Cached;
use crate::write::Write;

/// Leaves room for a digest and a number within a name's 253 characters.
const MAX_TASK_PREFIX_CHARS: usize = 200;

pub fn place(view: View, claims: &Claims, unplaced: &[&Cached<InferenceJob>], writes: &mut Writes) {
    let View { world, now, .. } = view;
    let mut queue = Vec::new();
    for &cached in unplaced {
        match cached.object.spec.model.uri.parse::<ModelUri>() {
            Ok(model) => queue.push((cached, model.key(), model)),
            Err(error) => {
                let failure = Failure::new(Reason::InvalidRequest, error.to_string());
                writes.extend(status::reject(&cached.object, &failure, now));
            }
        }
    }
    if queue.is_empty() {
        return;
    }

    let gpus: Vec<_> = world.gpus.iter().map(|cached| &*cached.object).collect();
    let jobs = queue.iter().map(|(cached, model, _)| {
        let job = &*cached.object;
        let failed_on = job.attempts().iter().flat_map(|attempt| &attempt.gpus);
        planner::Job {
            namespace: id(job).0,
            model,
            created: since_epoch(created(job)),
            not_before: since_epoch(retry::not_before(job)),
            failed_on: failed_on.map(String::as_str).collect(),
        }
    });
    let snapshot = Snapshot {
        gpus: fleet::snapshot(view, claims),
        jobs: jobs.collect(),
        last_served: (world.last_served.iter())
            .map(|(namespace, &at)| (namespace.as_str(), since_epoch(at)))
            .collect(),
    };

    for Decision { job, outcome } in planner::plan(&snapshot, since_epoch(now)) {
        if writes.is_full() {
            break;
        }
        let (cached, _, model) = &queue[job];
        let job = &cached.object;
        writes.extend(match outcome {
            Outcome::Place { gpu, why } => match work(job, model) {
                Ok(work) => Some(Write::CreateTask(task(job, work, gpus[gpu], why).into())),
                Err(failure) => status::reject(job, &failure, now),
            },
            Outcome::Wait(tally) => status::wait(cached, &tally, now),
            // The status of the failed attempt already says so.
            Outcome::BackOff => None,
        });
    }
}

fn since_epoch(time: Timestamp) -> planner::Time {
    time.as_duration().try_into().unwrap_or_default()
}

fn work(job: &InferenceJob, model: &ModelUri) -> Result<Work, Failure> {
    let work = Work {
        model: model.clone(),
        prompts: job.spec.input.prompts.clone(),
        parameters: job.spec.parameters.clone().unwrap_or_default(),
        evict: Vec::new(),
    };
    // The schema counts characters, and a character may take six bytes.
    match work.stored_bytes() {
        ..=MAX_WORK_BYTES => Ok(work),
        bytes => Err(Failure::new(
            Reason::InvalidRequest,
            format!(
                "the prompts take {bytes} bytes as JSON, and the limit is {MAX_WORK_BYTES}: \
                 split them over several jobs"
            ),
        )),
    }
}

/// The name depends only on the job and the attempt, so that a repeat cannot run the job twice.
fn task(job: &InferenceJob, work: Work, gpu: &Gpu, why: Warmth) -> InferenceTask {
    let attempt = retry::current_attempt(job);
    let (namespace, job_name) = id(job);
    let prefix = &job_name[..job_name.floor_char_boundary(MAX_TASK_PREFIX_CHARS)];
    let name = format!(
        "{}-{}-{attempt}",
        prefix.trim_end_matches('.'),
        digest(uid(job))
    );
    let gpu_name = id(gpu).1;
    let worker = match &gpu.spec.holder {
        Some(holder) if why.keeps_worker() => holder.pod.clone(),
        _ => format!("warmset-worker-{}", digest(&format!("{name}/{gpu_name}"))),
    };
    InferenceTask {
        metadata: ObjectMeta {
            namespace: Some(namespace.to_owned()),
            name: Some(name),
            owner_references: Some(controlled_by(job)),
            ..ObjectMeta::default()
        },
        spec: InferenceTaskSpec {
            attempt,
            node: gpu.spec.node.clone(),
            gpus: vec![gpu_name.to_owned()],
            worker,
            why: why.to_string(),
            work,
        },
        status: None,
    }
}
