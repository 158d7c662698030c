//! Which busy worker downloads the model of a job that needs several GPUs.

use warmset_core::{Footprint, ModelKey, Priority};
use warmset_placement::{Job, Learner, Snapshot, plan};

use crate::builders::{NOW, PHI, QWEN, footprint, sized};
use crate::wide_builders::{add_busy_worker, nodes, occupy, wide};

fn waiting(model: &'static ModelKey, gpus: usize) -> Job<'static> {
    Job {
        model,
        lineage: model,
        ..wide(gpus)
    }
}

/// The GPUs that are told to download, if [`QWEN`] has this footprint.
fn downloads<'a>(fleet: &Snapshot<'a>, jobs: &[Job<'a>], footprint: Footprint) -> Vec<usize> {
    let (mut fleet, mut learner) = (fleet.clone(), Learner::default());
    fleet.jobs = jobs.to_vec();
    learner.measured("a", &QWEN, footprint, NOW);
    let downloads = plan(&fleet, &learner, NOW).downloads;
    downloads.into_iter().map(|(gpu, _)| gpu).collect()
}

#[test]
fn a_node_that_cannot_run_the_job_does_not_download_its_model() {
    let mut too_few = nodes(&[3]);
    occupy(&mut too_few, &[0], "a");
    let mut too_small = nodes(&[4]);
    for gpu in &mut too_small.gpus {
        *gpu = sized(gpu.clone(), 16);
    }
    occupy(&mut too_small, &[0], "a");
    let mut enough = nodes(&[4]);
    occupy(&mut enough, &[0], "a");

    let job = [waiting(&QWEN, 4)];
    for (fleet, expected) in [(too_few, &[][..]), (too_small, &[]), (enough, &[0])] {
        assert_eq!(downloads(&fleet, &job, footprint(100)), expected);
    }
}

#[test]
fn the_node_that_is_reserved_for_the_job_downloads_its_model() {
    let mut fleet = nodes(&[2, 2]);
    occupy(&mut fleet, &[0, 2], "a");
    for (node, gpu) in [(0, 0), (1, 2)] {
        let job = Job {
            reserved_node: Some(node),
            ..waiting(&QWEN, 2)
        };
        assert_eq!(downloads(&fleet, &[job], footprint(1)), [gpu]);
    }
}

#[test]
fn a_worker_with_several_gpus_downloads_one_model_at_a_time() {
    let mut fleet = nodes(&[2]);
    add_busy_worker(&mut fleet, 0..2, "a", Priority::Normal);
    let jobs = [waiting(&QWEN, 2), waiting(&PHI, 2)];
    assert_eq!(downloads(&fleet, &jobs, footprint(1)), [0]);
}
