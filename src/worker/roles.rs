//! Which roles a process has, and so which queues it consumes.

use std::str::FromStr;

use crate::domain::fault::{Fault, Result};
use crate::domain::message::Queue;
use crate::domain::text::nearest;
use crate::purge::Deployment;

#[derive(Clone, PartialEq)]
pub enum Role {
    Watcher,
    /// Runs the batches of the named participant, or of all.
    Participant(Option<String>),
    Verifier,
    Failure,
    Api,
}

impl FromStr for Role {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let names = ["watcher", "participant", "verifier", "failure", "api"];
        match text.trim() {
            "watcher" => Ok(Self::Watcher),
            "verifier" => Ok(Self::Verifier),
            "api" => Ok(Self::Api),
            "failure" => Ok(Self::Failure),
            "participant" => Ok(Self::Participant(None)),
            other => match other.strip_prefix("participant:") {
                Some(name) => Ok(Self::Participant(Some(name.to_owned()))),
                None => Err(format!("the roles are {}{}", names.join(", "), nearest(other, names))),
            },
        }
    }
}

pub struct Roles {
    /// Whether this process has the role `watcher`.
    pub watches: bool,
    pub serves_api: bool,
    /// The queues that this process consumes.
    pub queues: Vec<Queue>,
    /// Every queue of the deployment.
    pub all_queues: Vec<Queue>,
}

impl Roles {
    /// An empty list of `roles` means all of them.
    pub fn new(roles: &[Role], deployment: &Deployment) -> Result<Self> {
        let participants = deployment.own_plan.order();
        for role in roles {
            if let Role::Participant(Some(name)) = role
                && !participants.contains(&name.as_str())
            {
                return Err(Fault::blocked(format!(
                    "--roles: there is no participant `{name}`{}",
                    nearest(name, participants)
                )));
            }
        }
        let has = |role| roles.is_empty() || roles.contains(&role);
        let participant_queues = participants.into_iter().map(|name| Queue::Participant(name.to_owned()));
        let all_queues: Vec<Queue> =
            [Queue::DeadLetter, Queue::Verifier].into_iter().chain(participant_queues).collect();
        let consumes = |queue: &&Queue| match queue {
            Queue::Verifier => has(Role::Verifier),
            Queue::DeadLetter => has(Role::Failure),
            Queue::Participant(name) => has(Role::Participant(None)) || has(Role::Participant(Some(name.clone()))),
        };
        Ok(Self {
            watches: has(Role::Watcher),
            serves_api: has(Role::Api),
            queues: all_queues.iter().filter(consumes).cloned().collect(),
            all_queues,
        })
    }

    /// Whether this process needs the ledger, as the watcher and the verifier do. Those two roles also send the pending
    /// deliveries.
    pub fn uses_ledger(&self) -> bool {
        self.watches || self.queues.contains(&Queue::Verifier)
    }
}
