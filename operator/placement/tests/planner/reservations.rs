//! How a job that needs several GPUs waits for them, and how limits count them.

use warmset_core::{Priority, Range};
use warmset_placement::{
    Batch, Demand, GpuQuota, Job, Limits, Member, QuotaResource, Snapshot, Teams, Time, plan,
};

use crate::builders::NOW;
use crate::wide_builders::{
    add_busy_worker, add_worker, nodes, occupy, sets, sets_with, wide, with_heads,
};

fn of(namespace: &'static str, gpus: usize) -> Job<'static> {
    Job {
        namespace,
        ..wide(gpus)
    }
}

fn reserved_nodes<'a>(fleet: &Snapshot<'a>, jobs: &[Job<'a>]) -> Vec<(usize, usize)> {
    let snapshot = Snapshot {
        jobs: jobs.to_vec(),
        ..fleet.clone()
    };
    Vec::from_iter(plan(&snapshot, &with_heads(1, 8), NOW).reservations)
}

fn batch(namespace: &'static str, gpus: usize, members: &[&[usize]]) -> Job<'static> {
    let members = (0..).zip(members).map(|(nth, gpus)| Member {
        gpus: gpus.to_vec(),
        ranges: vec![(
            1,
            Range {
                first: nth,
                end: nth + 1,
            },
        )],
        is_generating: true,
        ..Member::default()
    });
    let batch = Batch {
        requests: 10_000,
        parallelism: 4,
        members: members.collect(),
        ..Batch::default()
    };
    Job {
        demand: Demand::Ranges(batch.into()),
        ..of(namespace, gpus)
    }
}

fn limited(max_gpus: usize) -> Teams {
    let limits = Limits {
        max_gpus: Some(max_gpus),
        ..Limits::default()
    };
    Teams {
        namespaces: [("a".to_owned(), limits)].into(),
        ..Teams::default()
    }
}

fn add_quota(fleet: &mut Snapshot, hard: usize) {
    let resource = QuotaResource::Extended;
    fleet.gpu_quotas = vec![(
        "a",
        GpuQuota {
            name: "gpus",
            resource,
            hard,
            used_by_others: 0,
            admitted: 0,
        },
    )];
    for gpu in &mut fleet.gpus {
        gpu.quota_resource = Some(resource);
    }
}

#[test]
fn the_node_that_is_closest_to_free_is_kept_from_later_jobs_and_no_other() {
    let mut fleet = nodes(&[4, 4]);
    occupy(&mut fleet, &[0, 1, 2, 4], "b");
    let jobs = [wide(4), wide(1), wide(1)];
    assert_eq!(reserved_nodes(&fleet, &jobs), [(0, 1)]);
    let told = sets_with(&fleet, &jobs, &with_heads(1, 8));
    assert!(
        told[0].ends_with("each worker needs 4 GPUs of one node"),
        "{told:?}"
    );
    assert_eq!(told[1], "[3]");
    assert!(told[2].contains("reserved for an earlier job"), "{told:?}");
}

#[test]
fn a_reservation_keeps_its_node_and_its_place_until_any_node_is_free() {
    let mut fleet = nodes(&[4, 4]);
    occupy(&mut fleet, &[0, 1, 4], "a");
    let reserving = Job {
        reserved_node: Some(0),
        ..wide(4)
    };
    let jobs = [
        of("b", 1),
        of("c", 1),
        of("d", 1),
        of("e", 1),
        reserving.clone(),
    ];
    assert_eq!(sets(&fleet, &jobs), ["[5]", "[6]", "[7]", "waits", "waits"]);
    assert_eq!(reserved_nodes(&fleet, &jobs), [(4, 0)]);

    fleet.gpus[4].tasks.clear();
    assert_eq!(sets(&fleet, &[reserving]), ["[4, 5, 6, 7]"]);
}

#[test]
fn a_higher_priority_still_takes_a_reserved_gpu() {
    let mut fleet = nodes(&[2]);
    occupy(&mut fleet, &[0], "b");
    let urgent = Job {
        priority: Priority::High,
        ..wide(1)
    };
    assert_eq!(
        sets(
            &fleet,
            &[
                Job {
                    reserved_node: Some(0),
                    ..wide(2)
                },
                urgent
            ]
        ),
        ["waits", "[1]"]
    );
}

#[test]
fn no_reservation_goes_ahead_of_an_earlier_job_or_shares_a_gpu_with_another() {
    let mut fleet = nodes(&[4]);
    occupy(&mut fleet, &[0, 1, 2, 3], "b");
    assert_eq!(reserved_nodes(&fleet, &[wide(1), wide(4)]), []);
    assert_eq!(reserved_nodes(&fleet, &[wide(3), wide(3)]), [(0, 0)]);
    assert_eq!(
        reserved_nodes(&fleet, &[wide(2), wide(2)]),
        [(0, 0), (1, 0)]
    );
}

#[test]
fn a_namespace_drains_a_smaller_one_only_once_its_job_is_overdue() {
    let mut fleet = nodes(&[4, 1, 1, 1]);
    occupy(&mut fleet, &[0], "b");
    occupy(&mut fleet, &[4, 5, 6], "a");
    assert_eq!(reserved_nodes(&fleet, &[wide(4)]), []);
    assert_eq!(
        reserved_nodes(
            &fleet,
            &[Job {
                created: Time::ZERO,
                ..wide(4)
            }]
        ),
        [(0, 0)]
    );
}

#[test]
fn a_batch_gives_up_the_reserved_gpus_and_keeps_the_rest() {
    let mut fleet = nodes(&[2, 2]);
    occupy(&mut fleet, &[0, 1, 2, 3], "b");
    let running = batch("b", 1, &[&[0], &[1], &[2], &[3]]);
    assert_eq!(sets(&fleet, &[running, wide(2)]), ["[2]", "[3]", "waits"]);
}

#[test]
fn parallelism_counts_workers_and_a_further_worker_reserves_nothing() {
    let placed = sets(&nodes(&[8, 8]), &[batch("a", 2, &[])]);
    assert_eq!(placed, ["[0, 1]", "[2, 3]", "[4, 5]", "[6, 7]"]);

    let mut fleet = nodes(&[4]);
    add_busy_worker(&mut fleet, 0..2, "a", Priority::Normal);
    occupy(&mut fleet, &[2], "b");
    let later = Job {
        priority: Priority::Low,
        ..of("c", 1)
    };
    assert_eq!(
        sets(&fleet, &[batch("a", 2, &[&[0, 1]]), later]),
        ["waits", "[0, 1]", "[3]"]
    );
}

#[test]
fn a_wide_batch_keeps_its_gpus_between_two_steps() {
    let mut fleet = nodes(&[2]);
    add_worker(&mut fleet, 0..2, "a");
    let jobs = [
        of("b", 1),
        Job {
            demand: Demand::BetweenSteps(vec![0, 1]),
            ..wide(2)
        },
    ];
    assert_eq!(sets(&fleet, &jobs), ["waits"]);
    assert_eq!(reserved_nodes(&fleet, &jobs), [(1, 0)]);
}

#[test]
fn a_fair_share_counts_every_gpu() {
    let jobs = [wide(4), wide(4), of("b", 2), of("b", 2)];
    assert_eq!(
        sets(&nodes(&[8]), &jobs),
        ["[0, 1, 2, 3]", "waits", "[4, 5]", "[6, 7]"]
    );
}

#[test]
fn a_team_limit_counts_every_gpu_and_later_jobs_do_not_refill_it() {
    let (teams, mut fleet) = (limited(4), nodes(&[8]));
    fleet.teams = Some(&teams);
    assert_eq!(sets(&fleet, &[wide(4), wide(1)]), ["[0, 1, 2, 3]", "waits"]);
    occupy(&mut fleet, &[0], "a");
    assert_eq!(
        sets(&fleet, &[wide(4), wide(1), of("b", 1)]),
        ["waits", "waits", "[1]"]
    );
}

#[test]
fn a_job_wider_than_its_limit_or_quota_says_so_and_blocks_no_one() {
    let teams = limited(2);
    let mut fleets = [nodes(&[4]), nodes(&[4])];
    fleets[0].teams = Some(&teams);
    add_quota(&mut fleets[1], 2);
    for (fleet, cause) in fleets
        .iter()
        .zip(["may use at most 2", "ResourceQuota gpus leaves 2"])
    {
        let told = sets_with(fleet, &[wide(4), wide(2)], &with_heads(1, 8));
        assert!(
            told[0].starts_with("each worker needs 4 GPUs") && told[0].contains(cause),
            "{told:?}"
        );
        assert_eq!(told[1], "[0, 1]");
    }
}

#[test]
fn idle_workers_give_up_their_quota_once_that_lets_a_wide_job_start() {
    let mut fleet = nodes(&[4, 2]);
    add_quota(&mut fleet, 4);
    add_worker(&mut fleet, 4..5, "a");
    occupy(&mut fleet, &[5], "a");
    fleet.jobs = vec![wide(4), wide(1)];
    let removals = |fleet: &Snapshot| Vec::from_iter(plan(fleet, &with_heads(1, 8), NOW).removals);
    assert_eq!(sets(&fleet, &fleet.jobs), ["waits", "waits"]);
    assert_eq!(removals(&fleet), [0; 0]);
    fleet.gpus[5].tasks.clear();
    assert_eq!(removals(&fleet), [4, 5]);
}
