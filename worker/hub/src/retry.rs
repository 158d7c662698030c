//! Retries requests to the hub.

use std::time::{Duration, SystemTime};

use backon::{BlockingRetryable, ExponentialBuilder};
use reqwest::header::{HeaderMap, RETRY_AFTER};
use warmset_storage::CancelToken;

use super::error::{ModelError, Result};

pub const FIRST_PAUSE: Duration = Duration::from_millis(500);
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(FIRST_PAUSE)
    .with_max_times(4);
/// The hub counts requests in windows of five minutes, so it has no cause to ask for more.
const MAX_PAUSE: Duration = Duration::from_secs(310);

/// Repeats `attempt` while the hub is unavailable, and waits at least as long as the hub asks.
pub fn retry<T>(cancel: &CancelToken, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    (|| {
        cancel
            .check()
            .map_err(ModelError::from)
            .and_then(|()| attempt())
    })
    .retry(BACKOFF)
    .when(is_worth_retrying)
    // The pause depends on the error, which backon shows to `notify` and not to `sleep`.
    .sleep(|_| {})
    .notify(|error, backoff| {
        if let ModelError::HubUnavailable { cause, retry_after } = error {
            let pause = backoff.max(retry_after.unwrap_or_default());
            tracing::warn!("{cause}; trying again in {pause:.1?}");
            let _ = cancel.sleep(pause);
        }
    })
    .call()
}

pub fn is_worth_retrying(error: &ModelError) -> bool {
    matches!(error, ModelError::HubUnavailable { retry_after, .. } if *retry_after <= Some(MAX_PAUSE))
}

/// The wait that a refusal asks for: in `Retry-After`, or as in `RateLimit: "api";r=0;t=55`.
pub fn requested_wait(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let text = |name: &str| headers.get(name)?.to_str().ok();
    let seconds = |text: &str| text.parse().ok().map(Duration::from_secs);
    let until = |date: &str| {
        httpdate::parse_http_date(date)
            .ok()?
            .duration_since(now)
            .ok()
    };
    let retry_after =
        text(RETRY_AFTER.as_str()).and_then(|text| seconds(text).or_else(|| until(text)));
    retry_after.or_else(|| {
        // The header is on every reply; its time matters only once nothing remains.
        let policies = text("ratelimit")?.split(',');
        let parameters = policies.map(|policy| policy.split(';').map(str::trim));
        let mut spent = parameters.filter(|policy| policy.clone().any(|part| part == "r=0"));
        spent
            .next()?
            .find_map(|part| seconds(part.strip_prefix("t=")?))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_is_read_from_each_header_that_can_carry_it() {
        for (name, value, seconds) in [
            ("retry-after", "7", Some(7)),
            ("retry-after", "Thu, 01 Jan 1970 00:01:00 GMT", Some(60)),
            ("retry-after", "soon", None),
            ("ratelimit", "\"api\";r=0;t=55", Some(55)),
            ("ratelimit", "\"api\";r=12;t=55", None),
            (
                "ratelimit",
                "\"api\";r=3;t=9, \"resolvers\"; r=0; t=4",
                Some(4),
            ),
        ] {
            let mut headers = HeaderMap::new();
            headers.insert(name, value.parse().unwrap());
            let wait = requested_wait(&headers, SystemTime::UNIX_EPOCH);
            assert_eq!(wait, seconds.map(Duration::from_secs), "{name}: {value}");
        }
    }
}
