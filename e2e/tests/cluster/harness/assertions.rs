//! Waits for conditions, and checks text.

use std::fmt::Debug;
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{env, thread};

use serde_json::Value;

/// Far longer than anything takes on a busy machine. It is there only to end a hang.
static TIMEOUT: LazyLock<Duration> = LazyLock::new(|| {
    let minutes = env::var("WARMSET_TEST_TIMEOUT_MINUTES");
    Duration::from_mins(minutes.map_or(3, |it| it.parse().expect("a number of minutes")))
});
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(300);

/// Polls until the result is the wanted one, and returns it.
#[track_caller]
pub fn eventually<T: Debug>(what: &str, poll: impl Fn() -> T, is_wanted: impl Fn(&T) -> bool) -> T {
    let deadline = Instant::now() + *TIMEOUT;
    loop {
        let began = Instant::now();
        let seen = poll();
        if is_wanted(&seen) {
            return seen;
        }
        assert!(
            Instant::now() < deadline,
            "gave up waiting until {what}; last saw {seen:?}"
        );
        // A costly poll is repeated less often, which leaves the CPU to the cluster.
        thread::sleep((8 * began.elapsed()).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
    }
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    match value.as_str() {
        Some(text) => text,
        None => panic!("expected a string, found {value}"),
    }
}

#[track_caller]
pub fn assert_mentions(text: &str, words: &str) {
    assert!(text.contains(words), "expected {words:?} in: {text}");
}
