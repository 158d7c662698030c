use warmset_core::Policy::{Custom, LeastLoaded};
use warmset_placement::{Expression, Gpu, Job};

use crate::builders::{LLAMA, empty, holding, job, placed, sized};

/// What becomes of a job with the expression. The job after it must always be placed.
fn outcome(source: &str) -> String {
    let expression = match Expression::compile(source) {
        Ok(expression) => expression,
        Err(error) => return error.to_string(),
    };
    let hopper = Gpu {
        product: "H100",
        compute_capability: (9, 0),
        ..empty("hopper")
    };
    let gpus = [
        sized(empty("small"), 16),
        holding("warm", "a", &[&LLAMA]),
        hopper,
    ];
    let mut outcomes = placed(
        &gpus,
        &[
            Job {
                expression: Some(&expression),
                ..job(Custom)
            },
            job(LeastLoaded),
        ],
    );
    assert!(gpus.iter().any(|gpu| gpu.name == outcomes[1]));
    outcomes.swap_remove(0)
}

#[test]
fn the_highest_value_wins() {
    for (source, gpu) in [
        ("-gpu.memoryBytes", "small"),
        (&format!("{}-gpu.memoryBytes", "1+".repeat(14)), "small"),
        ("gpu.warm ? 10 - gpu.tasks : job.size", "warm"),
        ("gpu.computeCapability * double(gpu.weight)", "hopper"),
        (
            "gpu.product.startsWith('H') && gpu.node == 'node' ? 1 : 0",
            "hopper",
        ),
        (
            "gpu.name in ['warm', 'other'] ? gpu.freeBytes : job.failures",
            "warm",
        ),
        ("{'A100': 1, 'H100': 2}[gpu.product]", "hopper"),
    ] {
        assert_eq!(outcome(source), gpu, "{source}");
    }
}

#[test]
fn a_bad_expression_fails_its_own_job_with_the_cause() {
    for (source, cause) in [
        ("", "not valid CEL"),
        ("gpu.tasks +", "not valid CEL"),
        ("'é\\u12' + 日本", "not valid CEL"),
        ("gpu.speed", "cannot use gpu.speed: it has gpu.{name,"),
        ("cluster", "cannot use cluster"),
        ("gpu.warm", "not a number"),
        ("0.0 / 0.0", "not a number"),
        ("1 / gpu.tasks", "fails on GPU"),
        ("gpu.memoryBytes * gpu.memoryBytes", "fails on GPU"),
        ("gpu.name + 1", "fails on GPU"),
        ("[1][5]", "fails on GPU"),
    ] {
        assert!(
            outcome(source).contains(cause),
            "{source}: {}",
            outcome(source)
        );
    }
}

#[test]
fn a_costly_expression_is_refused_before_it_runs() {
    for (source, cause) in [
        (
            "size([1, 2].map(x, [1, 2].map(y, x)))".to_owned(),
            "may not loop",
        ),
        ("gpu.name.matches('a') ? 1 : 0".to_owned(), "may not loop"),
        (format!("size([{}1])", "1,".repeat(200)), "too costly"),
        (format!("size('{}')", "a".repeat(2000)), "too costly"),
        (format!("{}1{}", "(".repeat(500), ")".repeat(500)), "nests"),
        (format!("{}1", "[".repeat(1000)), "nests"),
        (format!("{}1", "1+".repeat(500)), "nests"),
        (format!("{}1", "true?1:".repeat(140)), "nests"),
    ] {
        assert!(
            outcome(&source).contains(cause),
            "{source}: {}",
            outcome(&source)
        );
    }
}
