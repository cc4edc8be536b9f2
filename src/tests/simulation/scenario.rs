//! The deployment in which a schedule runs, and the parts of it that the seed chooses.

use std::num::NonZeroU32;
use std::ops::Range;

use fastrand::Rng;

use super::driver::complete;
use super::proxy::Proxy;
use super::stores::Stores;
use super::task::{Envelope, Task};
use crate::config::{self, Config, Source};
use crate::database::Database;
use crate::domain::message::Queue;
use crate::operator::install;
use crate::participants::{Context, LocatedDatabase, Participants, Sections};
use crate::purge::Deployment;

/// How many handlers may be under way at once. It is less than a connection pool's size.
pub const MAX_HANDLERS: usize = 6;

/// The configuration, without its participants. The simulated clock advances by a few seconds or by an hour. Every
/// delay with jitter is between those two amounts, so the jitter cannot affect a schedule.
const BASE_CONFIG: &str = r#"
deployment = "simulation"
[tenants]
table = "workspaces"
key = "id"
fingerprint = ["created_on"]
on_scheduled = "UPDATE workspaces SET status = 'scheduled' WHERE id = $1"
on_cancelled = "UPDATE workspaces SET status = 'active' WHERE id = $1"
on_deleting = "UPDATE workspaces SET status = 'deleting' WHERE id = $1"
[ledger]
url = "ledger"
[limits]
retry_delay = "5m"
lease = "2m"
lost_after = "2m"
recounts = ["90m"]
"#;

const APP_TABLES: &str = r#"
contacts = { column = "workspace_id" }
notes = { via = "contacts", on = { contact_id = "id" } }
mentions = { column = "workspace_id" }
events = { column = "workspace_id", optional = true }
uploads = { column = "workspace_id", optional = true }
"#;

const CRM_TABLES: &str = r#"visits = { column = "workspace_id" }"#;

#[derive(Debug)]
pub struct Scenario {
    /// How many contacts each tenant has.
    pub size: i32,
    pub uses_crm: bool,
    pub has_blocker: bool,
    /// This flag and the next two each make one kind of disturbance frequent, so that it occurs several times in a
    /// schedule.
    pub moves_blockers: bool,
    pub stacks_suspensions: bool,
    pub changes_schema: bool,
    /// True when each process has one role, so that the processes' cached catalogs can differ.
    pub splits_roles: bool,
    batch_rows: u32,
    lanes: u32,
    attempts: u32,
    rounds: u32,
}

impl Scenario {
    pub fn draw(rng: &mut Rng) -> Self {
        let (size, batch_rows, lanes) = match rng.u8(0..8) {
            0..4 => (rng.i32(1..=3), 100, 2),
            4 => (rng.i32(2..=4), rng.u32(2..=4), 1),
            _ => (rng.i32(6..=7), 3, rng.u32(2..=3)),
        };
        Self {
            size,
            uses_crm: rng.u8(0..5) == 0,
            has_blocker: rng.u8(0..6) == 0,
            moves_blockers: rng.u8(0..5) == 0,
            stacks_suspensions: rng.u8(0..4) == 0,
            changes_schema: rng.u8(0..3) == 0,
            splits_roles: rng.bool(),
            batch_rows,
            lanes,
            attempts: rng.u32(1..=4),
            rounds: rng.u32(1..=3),
        }
    }

    /// Returns the role of the process that runs this task, or `None` if every process has all roles.
    pub fn role_for(&self, task: &Task) -> Option<Role> {
        let role = match task {
            Task::Deliver(Envelope { message, is_dead: false }) => match Queue::of(&message.step) {
                Queue::Participant(name) if name == "app" => Role::App,
                Queue::Participant(_) => Role::Crm,
                _ => Role::Verifier,
            },
            Task::Watch | Task::Recount | Task::CompareLedger | Task::StartUp => Role::Watcher,
            _ => Role::Other,
        };
        self.splits_roles.then_some(role)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Watcher,
    Verifier,
    App,
    Crm,
    /// The API, the failure worker, and the duties that read no catalog.
    Other,
}

impl Role {
    const ALL: [Self; 5] = [Self::Watcher, Self::Verifier, Self::App, Self::Crm, Self::Other];

    /// Returns the indexes of the processes that have this role, or of those that have all roles.
    pub fn processes(role: Option<Self>) -> Range<usize> {
        let first = role.unwrap_or(Self::Other) as usize * MAX_HANDLERS;
        first..first + MAX_HANDLERS
    }
}

/// The simulated processes. Each handler that is under way has one to itself, with its own caches and locks. They are
/// connected once and share their pools, because connecting takes longer than a whole schedule.
pub struct Processes {
    app_only: Fleet,
    with_crm: Fleet,
    /// The pools of `app` and of `crm`.
    pools: [Database; 2],
}

/// The processes that have one configuration.
struct Fleet {
    sections: Sections,
    processes: Vec<Deployment>,
}

impl Processes {
    pub async fn install(proxy: &mut Proxy, stores: &mut Stores) -> Self {
        let urls = [&stores.app, &stores.crm].map(|store| proxy.url(&store.name));
        let pools = urls.each_ref().map(|url| Database::new(url, "the proxy's address").unwrap());
        let app = section("app", &urls[0], APP_TABLES);
        let crm = section("crm", &urls[1], CRM_TABLES);
        let mut connect = async |sections: &str| {
            let source = Source::new(&stores.path("purge.toml"), format!("{BASE_CONFIG}{sections}"));
            let sections = Sections::parse(&source).unwrap();
            let mut processes = Vec::new();
            for _ in 0..Role::ALL.len() * MAX_HANDLERS {
                let connecting = Deployment::connect(Config::parse(&source).unwrap(), &sections, pools[0].clone());
                processes.push(complete(proxy, connecting).await.unwrap());
            }
            complete(proxy, install::migrate(&processes[0])).await.unwrap();
            Fleet { sections, processes }
        };
        let app_only = connect(&app).await;
        let with_crm = connect(&format!("{crm}{app}")).await;
        stores.remember_as_blank().await;
        Self { app_only, with_crm, pools }
    }

    /// Resets the processes for a scenario. If the schema will change, the first process of each role reads the catalog
    /// now, so that its cache can go stale as a long-running worker's would.
    pub async fn set_up(&mut self, proxy: &mut Proxy, scenario: &Scenario) -> &[Deployment] {
        let Fleet { sections, processes } = if scenario.uses_crm { &mut self.with_crm } else { &mut self.app_only };
        for process in processes.iter_mut() {
            reset(process, sections, scenario, &self.pools).await;
        }
        if scenario.changes_schema {
            let roles = if scenario.splits_roles { &Role::ALL[..] } else { &[Role::Watcher, Role::Other] };
            for role in roles {
                let process = &processes[Role::processes(Some(*role)).start];
                complete(proxy, process.full_plan()).await.unwrap();
            }
        }
        processes
    }
}

/// Returns a participant's section. Its timeouts are off, because they use the real clock and a frozen handler would
/// trigger them.
fn section(name: &str, url: &str, tables: &str) -> String {
    format!(
        "[[participants]]\nname = '{name}'\nkind = 'postgres'\nurl = '{url}'\n\
         settings = {{ lock_timeout = '0', statement_timeout = '0' }}\n[participants.tables]\n{tables}\n"
    )
}

/// Applies the limits of the scenario. The participants are made anew, so that they remember no earlier schedule.
async fn reset(process: &mut Deployment, sections: &Sections, scenario: &Scenario, [app, crm]: &[Database; 2]) {
    let limits = &mut process.config.limits;
    limits.batch_rows = NonZeroU32::new(scenario.batch_rows).unwrap();
    limits.lanes = NonZeroU32::new(scenario.lanes).unwrap();
    limits.attempts = NonZeroU32::new(scenario.attempts).unwrap();
    limits.rounds = NonZeroU32::new(scenario.rounds).unwrap();
    let mut located = Vec::new();
    for (position, (name, config)) in sections.of_kind::<config::Postgres>().enumerate() {
        let is_control = name == "app";
        let database = if is_control { app.clone() } else { crm.clone() };
        located.push(LocatedDatabase { name, position, config, database, is_control });
    }
    let Deployment { config, control, tenants, ledger, participants, .. } = process;
    let context =
        Context { control: &control.database, tenants, deployment: &config.deployment.0, limits: &config.limits };
    *participants = Participants::assemble(sections, located, context, ledger).await.unwrap();
}
