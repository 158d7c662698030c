//! docs/troubleshooting.md has a row for every reason that a job's status or an Event can show.

use std::collections::HashSet;
use std::sync::LazyLock;

use warmset_core::Reason;
use warmset_crds::InferenceJobStatus;
use warmset_placement::Obstacle;

use crate::executor::write::Event;

const MANUAL: &str = include_str!("../../../docs/troubleshooting.md");

/// The first cell of each row that has a fix.
static EXPLAINED: LazyLock<HashSet<&str>> = LazyLock::new(|| {
    let rows = MANUAL.lines().filter(|line| !line.ends_with("| |"));
    rows.filter_map(|row| {
        Some(
            row.strip_prefix("| ")?
                .split_once(" | ")?
                .0
                .trim_matches('`'),
        )
    })
    .collect()
});

#[track_caller]
fn assert_explained(reason: &str) {
    assert!(
        EXPLAINED.contains(reason),
        "add a row for {reason:?} to docs/troubleshooting.md"
    );
}

/// The mock API server calls this on each write, so every operator test also checks the manual.
/// The tests of `kubectl warmset why` then check that each of the manual's reasons has a diagnosis.
pub fn assert_all_explained(status: Option<&InferenceJobStatus>, events: &[Event]) {
    let conditions = status.iter().flat_map(|status| &status.conditions);
    let attempts = status.iter().flat_map(|status| &status.attempts);
    (conditions.map(|condition| &condition.reason))
        .chain(attempts.filter_map(|attempt| attempt.reason.as_ref()))
        .chain(events.iter().map(|event| &event.reason))
        .for_each(|reason| assert_explained(reason));
}

#[test]
fn the_manual_explains_every_failure_and_every_obstacle() {
    for reason in Reason::KNOWN {
        assert_explained(reason.as_str());
    }
    for obstacle in Obstacle::ALL {
        assert_explained(&obstacle.to_string());
    }
}
