//! How many GPUs a job gets for each worker, and what it asks of the autoscaled pools.

use warmset_core::Sizing;
use warmset_placement::{
    Availability, Job, Learner, NoPool, Pool, PoolCapacity, Snapshot, Time, Verdict, plan,
};

use crate::builders::{GIB, NOW, QWEN, footprint, sized};
use crate::wide_builders::{nodes, occupy, sets_with, wide, with_heads};

fn automatic(gpus: usize) -> Job<'static> {
    Job {
        may_resize: true,
        ..wide(gpus)
    }
}

fn outcome<'a>(fleet: &Snapshot<'a>, job: Job<'a>, gib: u64, heads: u64) -> String {
    sets_with(fleet, &[job], &with_heads(gib, heads)).remove(0)
}

fn pool(gpus_per_node: usize) -> Pool {
    Pool {
        name: "pool".to_owned(),
        node_selector: [("pool".to_owned(), "pool".to_owned())].into(),
        tolerations: Vec::new(),
        gpu_bytes: 80 * GIB,
        gpus_per_node,
        max_gpus: 24,
    }
}

fn with_pool<'a>(fleet: Snapshot<'a>, pool: &'a Pool) -> Snapshot<'a> {
    let pools = vec![PoolCapacity {
        pool,
        usable_bytes: pool.gpu_bytes,
        spare_gpus: pool.max_gpus,
    }];
    Snapshot { pools, ..fleet }
}

#[test]
fn it_is_the_fewest_that_fit_and_divide_the_heads() {
    let fleet = nodes(&[8]);
    for (gib, heads, expected) in [
        (40, 8, "[0]"),
        (41, 8, "Resize(2)"),
        (100, 8, "Resize(4)"),
        (100, 9, "Resize(3)"),
    ] {
        assert_eq!(outcome(&fleet, automatic(1), gib, heads), expected);
    }
    assert_eq!(outcome(&fleet, automatic(2), 100, 8), "Resize(4)");
    assert_eq!(outcome(&fleet, automatic(4), 100, 8), "[0, 1, 2, 3]");
    assert_eq!(outcome(&fleet, automatic(4), 100, 9), "Resize(3)");
    assert!(outcome(&fleet, wide(1), 100, 8).contains("8 too small"));
}

#[test]
fn a_larger_gpu_that_is_busy_or_in_a_pool_is_waited_for() {
    let mut fleet = nodes(&[4, 1]);
    fleet.gpus[4] = sized(fleet.gpus[4].clone(), 80);
    let mut taken = fleet.clone();
    taken.gpus[4].availability = Availability::OtherPod;
    occupy(&mut fleet, &[4], "b");
    let pool = pool(1);
    for fleet in [fleet, taken, with_pool(nodes(&[4]), &pool)] {
        assert!(outcome(&fleet, automatic(1), 60, 8).starts_with("0 of"));
    }
}

#[test]
fn several_gpus_go_before_offloading_and_after_a_fallback_that_fits_one() {
    let offloading = Job {
        max_offload_bytes: Some(100 * GIB),
        ..automatic(1)
    };
    assert_eq!(
        outcome(&nodes(&[2]), offloading.clone(), 60, 8),
        "Resize(2)"
    );
    assert_eq!(outcome(&nodes(&[1]), offloading, 60, 8), "[0]");

    let fallback = Job {
        model: &QWEN,
        ..automatic(1)
    };
    let job = Job {
        variants: vec![(automatic(1), 1.0), (fallback, 0.9)],
        ..automatic(1)
    };
    for (gib, expected) in [(30, "Switch"), (50, "Resize(2)")] {
        let mut learner = with_heads(60, 8);
        learner.measured("a", &QWEN, footprint(gib), NOW);
        let outcomes = sets_with(&nodes(&[2]), std::slice::from_ref(&job), &learner);
        assert!(outcomes[0].starts_with(expected), "{outcomes:?}");
    }
}

#[test]
fn an_earlier_jobs_measurement_or_a_stated_size_is_enough() {
    let later = Job {
        created: NOW + Time::from_secs(1),
        ..automatic(1)
    };
    assert_eq!(outcome(&nodes(&[4]), later, 60, 8), "Resize(2)");
    let sizing = Sizing {
        context_length: None,
        gpu_memory_bytes: Some(100 * GIB),
    };
    let stated = Job {
        sizing,
        ..automatic(1)
    };
    assert_eq!(
        sets_with(&nodes(&[4]), &[stated], &Learner::default()),
        ["Resize(4)"]
    );
}

#[test]
fn a_job_that_no_node_can_hold_says_how_many_gpus_of_what_size_it_needs() {
    let largest =
        "on one node, and the largest node that it may use has 2 of 40960 MiB: add such a node, or";
    for (job, gib, heads, need, fix) in [
        (
            automatic(1),
            140,
            8,
            "4 GPUs of 35840 MiB",
            "use a smaller or quantized model",
        ),
        (
            automatic(1),
            200,
            4,
            "4 GPUs of 51200 MiB",
            "use a smaller or quantized model",
        ),
        (
            wide(2),
            100,
            8,
            "2 GPUs of 51200 MiB",
            "use a smaller or quantized model",
        ),
        (
            wide(4),
            40,
            8,
            "4 GPUs of 10240 MiB",
            "lower spec.gpusPerWorker",
        ),
    ] {
        let told = outcome(&nodes(&[2, 1]), job, gib, heads);
        assert!(
            told.ends_with(&format!("the job needs {need} {largest} {fix}")),
            "{told}"
        );
    }
}

#[test]
fn a_pool_is_asked_for_whole_workers_within_its_limit() {
    let overdue = |gpus| Job {
        size: u64::MAX,
        created: Time::ZERO,
        ..wide(gpus)
    };
    let mut learner = with_heads(100, 12);
    crate::builders::ran(&mut learner, overdue(1).model, "A100", 1.0);
    // Each node of eight has room for only one worker of six.
    for (gpus_per_node, gpus, workers, last) in [
        (8, 4, 6, Verdict::PoolFull(0)),
        (8, 6, 3, Verdict::PoolFull(0)),
        (2, 4, 0, Verdict::NoPool(NoPool::TooFewGpus(4))),
    ] {
        let pool = pool(gpus_per_node);
        let mut fleet = with_pool(nodes(&[]), &pool);
        fleet.jobs = vec![overdue(gpus); 7];
        let scale_up = plan(&fleet, &learner, NOW).scale_up;
        assert_eq!(
            (scale_up.gpus.len(), scale_up.verdicts[&6]),
            (workers, last)
        );
    }
    let pool = pool(8);
    assert_eq!(
        outcome(&with_pool(nodes(&[]), &pool), automatic(1), 200, 8),
        "Resize(4)"
    );
}
