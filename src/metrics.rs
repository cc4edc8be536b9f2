//! Prometheus metrics. None has a tenant as a label: that would leak keys, and never stop growing.

use std::collections::HashMap;
use std::sync::LazyLock;

use prometheus::{
    Gauge, Histogram, HistogramVec, IntCounter, IntCounterVec, register_gauge, register_histogram,
    register_histogram_vec, register_int_counter, register_int_counter_vec,
};

const GAUGES: [(&str, &str); 11] = [
    ("database_up", "Whether the last scrape could read the control schema, and found no copy."),
    ("oldest_running_seconds", "Age of the oldest purge that is executing."),
    ("oldest_queued_seconds", "How long the oldest due message has waited for a worker."),
    ("oldest_due_seconds", "How long the oldest due request has waited for a watcher."),
    ("waiting_requests", "Requests that cannot start until a person acts, other than for a hold or a pause."),
    ("failed_requests", "Purges that wait for a retry."),
    ("owed_ledger_entries", "Entries that are not in the ledger yet."),
    ("owed_notices", "Notices and flushes that are not delivered yet."),
    ("restored_tenants", "Deleted tenants whose rows are back."),
    ("unreadable_ledger_entries", "Entries that this watcher could not read."),
    ("paused", "Whether all removal is paused."),
];

pub struct Metrics {
    pub removed: IntCounterVec,
    pub step_seconds: HistogramVec,
    pub queue_lag: Histogram,
    pub messages: IntCounterVec,
    pub purges: IntCounterVec,
    pub retries: IntCounter,
    pub revivals: IntCounter,
    pub dead_letters: IntCounter,
    gauges: HashMap<&'static str, Gauge>,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| register().expect("metric names are valid and distinct"));

impl Metrics {
    pub fn set(&self, gauge: &str, value: f64) {
        self.gauges[gauge].set(value);
    }
}

fn register() -> prometheus::Result<Metrics> {
    let gauge = |(name, help): (&'static str, &str)| Ok((name, register_gauge!(format!("tenant_purge_{name}"), help)?));
    Ok(Metrics {
        removed: register_int_counter_vec!(
            "tenant_purge_removed_total",
            "Rows and objects removed.",
            &["participant"]
        )?,
        step_seconds: register_histogram_vec!("tenant_purge_step_seconds", "Time for one message's work.", &["step"])?,
        queue_lag: register_histogram!(
            "tenant_purge_queue_lag_seconds",
            "Time from a message being due to its being taken."
        )?,
        messages: register_int_counter_vec!("tenant_purge_messages_total", "Messages received.", &["outcome"])?,
        purges: register_int_counter_vec!(
            "tenant_purge_purges_total",
            "Purges started, completed and failed.",
            &["event"]
        )?,
        retries: register_int_counter!("tenant_purge_retries_total", "Passing faults that were retried.")?,
        revivals: register_int_counter!("tenant_purge_revivals_total", "Overdue lanes that were queued again.")?,
        dead_letters: register_int_counter!("tenant_purge_dead_letters_total", "Dead letters stored.")?,
        gauges: GAUGES.into_iter().map(gauge).collect::<prometheus::Result<_>>()?,
    })
}

/// A counter that first appears at 1 shows no increase, so each label is there from the start.
pub fn render<'a>(participants: impl IntoIterator<Item = &'a str>) -> String {
    let labels = [
        (&METRICS.purges, ["started", "completed", "failed"]),
        (&METRICS.messages, ["handled", "ignored", "unreadable"]),
    ];
    let labels = labels.into_iter().flat_map(|(counter, labels)| labels.map(|label| (counter, label)));
    for (counter, label) in labels.chain(participants.into_iter().map(|name| (&METRICS.removed, name))) {
        counter.with_label_values(&[label]);
    }
    prometheus::TextEncoder::new().encode_to_string(&prometheus::gather()).unwrap_or_default()
}
