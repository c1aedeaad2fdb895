// What each product's advertising cost, and what share of its revenue that is.
// Arguments: {"from": "2026-03-01", "to": "2026-03-31"}
async function campaigns(json) {
  const reply = await api.call("market", "POST /v1/campaigns", { json });
  if (!reply.ok) throw new Error(`the marketplace answered ${reply.status}`);
  return reply.body;
}

const all = [];
for (let page = 1, more = true; more; page++) {
  const listed = await campaigns({ action: "list", page });
  all.push(...listed.campaigns);
  more = listed.has_next;
}

const products = {};
await Promise.all(
  all.map(async ({ id, sku }) => {
    const { days } = await campaigns({ action: "statistics", id, from: args.from, to: args.to });
    const product = (products[sku] ??= { sku, spend: 0, revenue: 0 });
    for (const day of days) {
      product.spend += day.spend;
      product.revenue += day.revenue;
    }
  }),
);

const rows = Object.values(products).sort((a, b) => b.spend - a.spend);
return {
  spend: rows.reduce((sum, row) => sum + row.spend, 0),
  products: rows.map((row) => ({ ...row, percent: row.revenue ? Math.round((100 * row.spend) / row.revenue) : null })),
};
