//! The tables, partitions and columns that the application's migrations add and drop while purges run.

use std::collections::BTreeSet;

/// Something that a migration can add. None has a foreign key, so a worker finds its rows only with an up-to-date
/// catalog. Each variant is declared after the one that it depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Addition {
    PartitionedTable,
    Partition(u8),
    Column,
    TableWithRule,
    TableWithoutRule,
}

/// What the application's database has beyond `app.sql`.
pub type Schema = BTreeSet<Addition>;

#[derive(Clone, Copy, Debug)]
pub enum Migration {
    /// Creates the addition, with rows of both tenants if it can hold rows.
    Add(Addition),
    Drop(Addition),
}

pub const TABLE_WITHOUT_RULE: &str = "invoices";

/// The padding puts three rows on a page, as in `app.sql`.
const COLUMNS: &str = "(workspace_id int NOT NULL, part int NOT NULL, padding char(200) DEFAULT '')";
const STORAGE: &str = "WITH (fillfactor = 10, autovacuum_enabled = false)";

impl Addition {
    /// The additions that migrations choose from. The partitioned table is there from the start.
    pub const CHOICES: [Self; 5] =
        [Self::Partition(1), Self::Partition(2), Self::Column, Self::TableWithRule, Self::TableWithoutRule];

    /// Returns the table that this addition is, or is a part of.
    pub fn table(self) -> &'static str {
        match self {
            Self::PartitionedTable | Self::Partition(_) | Self::Column => "events",
            Self::TableWithRule => "uploads",
            Self::TableWithoutRule => TABLE_WITHOUT_RULE,
        }
    }

    pub fn holds_rows(self) -> bool {
        !matches!(self, Self::PartitionedTable | Self::Column)
    }

    pub fn create(self) -> String {
        let table = format!("public.{}", self.table());
        match self {
            Self::PartitionedTable => format!("CREATE TABLE {table} {COLUMNS} PARTITION BY LIST (part)"),
            Self::Partition(n) => {
                format!("CREATE TABLE {table}_{n} PARTITION OF {table} FOR VALUES IN ({n}) {STORAGE}")
            }
            Self::Column => format!("ALTER TABLE {table} ADD source text NOT NULL DEFAULT 'web'"),
            Self::TableWithRule | Self::TableWithoutRule => format!("CREATE TABLE {table} {COLUMNS} {STORAGE}"),
        }
    }

    fn fill(self, rows: i32) -> String {
        let table = self.table();
        let part = if let Self::Partition(n) = self { n } else { 0 };
        format!(
            "INSERT INTO public.{table} (workspace_id, part)
             SELECT w, {part} FROM generate_series(1, {rows}) n, generate_series(1, 2) w ORDER BY n, w"
        )
    }

    fn remove(self) -> String {
        match self {
            Self::Partition(n) => format!("DROP TABLE public.{}_{n}", self.table()),
            Self::Column => format!("ALTER TABLE public.{} DROP source", self.table()),
            _ => format!("DROP TABLE public.{}", self.table()),
        }
    }
}

impl Migration {
    /// Returns the migration's SQL. Each tenant gets `rows` rows in a new table or partition.
    pub fn sql(self, rows: i32) -> String {
        match self {
            Self::Add(addition) if addition.holds_rows() => format!("{}; {}", addition.create(), addition.fill(rows)),
            Self::Add(addition) => addition.create(),
            Self::Drop(addition) => addition.remove(),
        }
    }

    pub fn adds_rows(self) -> bool {
        matches!(self, Self::Add(addition) if addition.holds_rows())
    }
}

pub fn tables(schema: &Schema) -> BTreeSet<&'static str> {
    schema.iter().map(|addition| addition.table()).collect()
}
