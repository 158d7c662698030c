//! Counts API writes, from the API server's own metrics.

use std::collections::BTreeMap;

use anyhow::Result;
use kube::Client;

const WRITING_VERBS: [&str; 6] = [
    "POST",
    "PUT",
    "PATCH",
    "APPLY",
    "DELETE",
    "DELETECOLLECTION",
];
/// A POST to one of these asks a question, and stores nothing.
const REVIEW_GROUPS: [&str; 2] = ["authentication.k8s.io", "authorization.k8s.io"];

pub struct Metrics(String);

impl Metrics {
    pub async fn scrape(client: &Client) -> Result<Self> {
        Ok(Self(crate::api::get_text(client, "/metrics").await?))
    }

    /// Every write since the server started, whoever asked and whether or not it was refused.
    pub fn writes(&self) -> Writes {
        let mut writes = Writes::default();
        for (labels, count) in self.series("apiserver_request_total") {
            let label = |name| label(labels, name);
            if WRITING_VERBS.contains(&label("verb")) && !REVIEW_GROUPS.contains(&label("group")) {
                let path = [label("resource"), label("subresource")].join("/");
                let kind = format!("{} {}", label("verb"), path.trim_end_matches('/'));
                *writes.0.entry(kind).or_default() += count;
            }
        }
        writes
    }

    /// The requests that a `FlowSchema` has matched.
    pub fn requests_in(&self, flow_schema: &str) -> f64 {
        self.series("apiserver_flowcontrol_dispatched_requests_total")
            .filter(|(labels, _)| label(labels, "flow_schema") == flow_schema)
            .fold(0.0, |sum, (_, count)| sum + count)
    }

    fn series(&self, metric: &str) -> impl Iterator<Item = (&str, f64)> {
        self.0.lines().filter_map(move |line| {
            let rest = line.strip_prefix(metric)?.strip_prefix('{')?;
            let (labels, value) = rest.rsplit_once("} ")?;
            Some((labels, value.parse().ok()?))
        })
    }
}

fn label<'a>(labels: &'a str, name: &str) -> &'a str {
    let mut pairs = labels.split(',').filter_map(|pair| pair.split_once('='));
    let found = pairs.find(|&(key, _)| key == name);
    found.map_or("", |(_, value)| value.trim_matches('"'))
}

/// Counts by verb and resource, such as `PUT inferencejobs/status`.
#[derive(Default)]
pub struct Writes(BTreeMap<String, f64>);

impl Writes {
    /// Adds those made between two scrapes.
    pub fn add(&mut self, before: &Metrics, after: &Metrics) {
        let before = before.writes();
        for (kind, count) in after.writes().0 {
            let made = count - before.of(&kind);
            if made > 0.0 {
                *self.0.entry(kind).or_default() += made;
            }
        }
    }

    pub fn of(&self, kind: &str) -> f64 {
        self.0.get(kind).copied().unwrap_or_default()
    }

    /// All kinds but the leases, which kubelets and the API server renew by the clock.
    pub fn kinds(&self) -> impl Iterator<Item = &str> {
        let kinds = self.0.keys().map(String::as_str);
        kinds.filter(|kind| !kind.ends_with(" leases"))
    }

    /// The sum over [`Self::kinds`].
    pub fn total(&self) -> f64 {
        self.kinds().fold(0.0, |sum, kind| sum + self.of(kind))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn metrics(count: u32) -> Metrics {
        let series = [
            r#"code="200",group="",resource="pods",subresource="status",verb="PATCH""#,
            r#"code="409",group="",resource="pods",subresource="status",verb="PATCH""#,
            r#"code="201",group="",resource="pods",subresource="",verb="POST""#,
            r#"code="200",group="",resource="pods",subresource="",verb="GET""#,
            r#"code="200",group="coordination.k8s.io",resource="leases",verb="PUT""#,
            r#"code="201",group="authorization.k8s.io",resource="reviews",verb="POST""#,
        ];
        let lines = series.map(|labels| format!("apiserver_request_total{{{labels}}} {count}"));
        Metrics(lines.join("\n"))
    }

    #[test]
    fn refused_writes_count_but_reads_reviews_and_leases_do_not() {
        let mut writes = Writes::default();
        writes.add(&metrics(10), &metrics(13));
        let counts = writes.kinds().map(|k| format!("{k} {}", writes.of(k)));
        let counts: Vec<_> = counts.collect();
        assert_eq!(counts, ["PATCH pods/status 6", "POST pods 3"]);
    }
}
