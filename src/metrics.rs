//! Prometheus metrics. No metric has a tenant as a label, since that would expose tenant keys, and the number of time
//! series would never stop growing.

use std::collections::HashMap;
use std::sync::LazyLock;

use prometheus::{
    Gauge, Histogram, HistogramVec, IntCounter, IntCounterVec, register_gauge, register_histogram,
    register_histogram_vec, register_int_counter, register_int_counter_vec,
};

/// The name and help text of each gauge. The exported name begins with `tenant_purge_`.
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
    /// Sets the gauge that has this name in `GAUGES`.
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
        retries: register_int_counter!("tenant_purge_retries_total", "Transient faults that were retried.")?,
        revivals: register_int_counter!("tenant_purge_revivals_total", "Overdue lanes that were queued again.")?,
        dead_letters: register_int_counter!("tenant_purge_dead_letters_total", "Dead letters stored.")?,
        gauges: GAUGES.into_iter().map(gauge).collect::<prometheus::Result<_>>()?,
    })
}

/// Returns all metrics in Prometheus's text format.
pub fn render<'a>(participants: impl IntoIterator<Item = &'a str>) -> String {
    // Prometheus sees no increase in a counter that first appears at 1, so every label is created at 0.
    for event in ["started", "completed", "failed"] {
        METRICS.purges.with_label_values(&[event]);
    }
    for outcome in ["handled", "ignored", "unreadable"] {
        METRICS.messages.with_label_values(&[outcome]);
    }
    for participant in participants {
        METRICS.removed.with_label_values(&[participant]);
    }
    prometheus::TextEncoder::new().encode_to_string(&prometheus::gather()).unwrap_or_default()
}
