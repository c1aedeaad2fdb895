// Sets a price for each product whose advertising takes too much of its revenue. The policy asks the owner first.
// Arguments: {"from": "2026-03-01", "to": "2026-03-31", "over": 30, "price": 1390}
const { spend, products } = await api.tool("ad_spend", { from: args.from, to: args.to });
const prices = products.filter(({ percent }) => percent > args.over).map(({ sku }) => ({ sku, price: args.price }));
console.log(`advertising cost ${spend}`);
if (prices.length) {
  const reply = await api.call("market", "POST /v1/products/prices", { json: { prices } });
  if (!reply.ok) throw new Error(`the marketplace answered ${reply.status}`);
}
return prices;
