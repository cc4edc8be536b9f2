//! The `[tenants]` section: the table that has one row for each tenant.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::retain::{self, Replacement, Strip};
use super::values::{self, canonical_table_name};

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Tenants {
    #[serde(deserialize_with = "values::table_name")]
    pub table: String,
    /// The column that holds the tenant key.
    pub key: String,
    /// The column that holds a name to show for the tenant.
    #[serde(skip_serializing)]
    pub label: Option<String>,
    /// The columns that never change, and so tell a tenant from a later one with the same tenant key.
    #[serde(default, deserialize_with = "values::one_or_many")]
    pub fingerprint: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent: Option<Parent>,
    /// The values that overwrite columns of the tenant's row, if it must stay because retained rows refer to it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub set: BTreeMap<String, Replacement>,
    /// The columns of the tenant's row that are set to NULL, if it must stay because retained rows refer to it.
    #[serde(default, deserialize_with = "values::one_or_many", skip_serializing_if = "Vec::is_empty")]
    pub set_null: Vec<String>,
    // The hooks and `refuse_if` run before a job exists, so they are not serialized into its plan.
    #[serde(skip_serializing)]
    pub on_scheduled: Option<String>,
    #[serde(skip_serializing)]
    pub on_cancelled: Option<String>,
    #[serde(skip_serializing)]
    pub on_deleting: Option<String>,
    /// Maps each reason for refusing a purge to a query that finds a row while that reason applies.
    #[serde(default, skip_serializing)]
    pub refuse_if: BTreeMap<String, String>,
}

impl Tenants {
    pub fn strip(&self) -> Result<Strip, String> {
        retain::strip(&self.set, &self.set_null)
    }
}

/// The row that several tenants may belong to, such as a customer.
#[derive(Clone, Deserialize, Serialize)]
#[serde(from = "WrittenParent", into = "WrittenParent")]
pub struct Parent {
    pub table: String,
    /// The column of the tenant table that refers to the parent.
    pub column: String,
    /// The table's name as the file spells it, perhaps with `public.`. It is serialized in place of `table`, because
    /// stored plans have this spelling, and a worker refuses to run a job whose plan differs from its configuration.
    table_as_written: String,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "a table, such as { table = \"customers\", column = \"customer_id\" }")]
struct WrittenParent {
    table: String,
    column: String,
}

impl From<WrittenParent> for Parent {
    fn from(WrittenParent { table, column }: WrittenParent) -> Self {
        Self { table: canonical_table_name(&table), column, table_as_written: table }
    }
}

impl From<Parent> for WrittenParent {
    fn from(parent: Parent) -> Self {
        Self { table: parent.table_as_written, column: parent.column }
    }
}
